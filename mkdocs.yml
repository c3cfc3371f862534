site_name: sizegen
site_description: Exact attention with positional biases on large point clouds, graphs and sequences
site_dir: build/site
use_directory_urls: false  # so that the built pages open from disk
hooks: [tools/manual.py]
extra_css: [site.css]
watch: [README.md, CHANGELOG.md, sizegen]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /examples/

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_", "!^extra_repr$"]
            merge_init_into_class: true
            separate_signature: true
            line_length: 88
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - Cookbook: cookbook.md
  - Attention:
      - The attention function: attention.md
      - Encodings: encodings.md
      - Your own functions: functions.md
      - Local attention: local.md
      - Graphs: graphs.md
      - Latent queries: latent-queries.md
  - Training:
      - Building models: training.md
      - Training on forces: forces.md
      - Hugging Face models: transformers.md
      - Several processes: distributed.md
      - GPUs: gpu.md
  - Size generalisation:
      - Auditing your model: audit.md
      - The size sweep: sweep.md
      - The other experiments: experiments.md
      - The paper's claims: paper.md
      - Results and clusters: results.md
      - Reading files: files.md
  - Theory:
      - Overview: theory/README.md
      - Length complexity: theory/length-complexity.md
      - C-RASP: theory/c-rasp.md
      - Limit transformers: theory/limit-transformers.md
      - Rank: theory/rank.md
  - Reference:
      - Benchmarks: benchmarks.md
      - API:
          - sizegen: api/README.md
          - sizegen.rpe: api/rpe.md
          - sizegen.nn: api/nn.md
          - sizegen.domains: api/domains.md
          - sizegen.experiments: api/experiments.md
          - sizegen.io: api/io.md
          - sizegen.theory: api/theory.md
      - Changelog: changelog.md
  - Internals:
      - Architecture: architecture.md
      - CPU kernels: cpu-kernels.md
      - GPU simulator: simulator.md
