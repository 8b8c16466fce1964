"""Under a tracer, a call of lazyops becomes the operator `lazyops::formula`.

Its program is the user's own calls, by their public names, with lengths left open. So the stored form does
not depend on the compiler, and whatever depends on sizes is decided when it runs, as in an eager call.
"""
