site_name: lazyops
site_dir: build/site
use_directory_urls: false  # so that the pages also open from a folder
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # it would be fetched by every reader; Pygments runs at the build
  navigation_depth: 2
extra_css: [style.css]
exclude_docs: hooks/
hooks: [docs/hooks/repository.py, docs/hooks/reference.py]
watch: [README.md, notebooks]
markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight: {noclasses: true, pygments_style: friendly}
  - pymdownx.superfences

nav:
  - Overview: index.md
  - tutorial.md
  - Recipes:
      - attention.md
      - losses.md
      - points.md
      - Kernel methods: kernels.md
      - recurrences.md
      - projects.md
      - keops.md
      - scale.md
  - speed.md
  - Writing formulas:
      - Dense code with @fuse: fuse.md
      - operations.md
      - torch-functions.md
      - masks.md
      - gradients.md
      - precision.md
      - limits.md
  - Under the hood:
      - Reading explain() and source(): inspecting.md
      - running.md
      - benchmarks.md
      - architecture.md
      - testing.md
  - Notebooks:
      - notebooks/01_max_plus.md
      - notebooks/02_neighbours_and_kmeans.md
      - notebooks/03_optimal_transport.md
      - notebooks/04_scans_windows_matrix_exp.md
      - notebooks/05_falkon.md
      - notebooks/06_attention_and_losses.md
      - notebooks/07_point_clouds.md
  - changelog.md
  - Reference:
      - reference.md
      - reference/lazyops.md
      - reference/lazyops.LazyTensor.md
      - reference/lazyops.linalg.md
      - reference/lazyops.kernels.md
      - reference/lazyops.solvers.md
      - reference/lazyops.distributed.md
      - reference/lazyops.keops.md
      - reference/lazyops.keops.config.md
      - reference/lazyops.keops.torch.md
      - reference/lazyops.keops.torch.cluster.md
      - reference/lazyops.keops.torch.utils.md
      - reference/lazyops.keops.numpy.md
      - reference/lazyops.keops.numpy.cluster.md
      - reference/lazyops.keops.numpy.utils.md
