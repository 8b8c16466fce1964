"""The compiler and runtime behind lazyops. Internal: nothing here is a stable interface.

formula -> staging -> lowering -> rewrites -> schedule -> emit -> runtime
"""
