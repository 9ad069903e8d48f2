site_name: shardruntime
site_description: Train an unchanged PyTorch model across devices within a memory budget
strict: true

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.sections
    - navigation.footer
    - toc.integrate
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [wide.css]

exclude_docs: |
  examples/

validation:
  anchors: warn
  omitted_files: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [packages/*/src]
          options:
            docstring_style: google
            docstring_section_style: list
            group_by_category: false
            heading_level: 2
            members_order: [__all__, source]
            separate_signature: true
            show_root_heading: true
            show_source: false

markdown_extensions:
  - admonition
  - tables
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: !relative $config_dir
      check_paths: true

nav:
  - Home: index.md
  - Quick starts:
      - fxmeta: start/fxmeta.md
      - ckptsolve: start/ckptsolve.md
      - shardsolve: start/shardsolve.md
      - shardruntime: start/shardruntime.md
  - Guides:
      - Trainers: guides/trainers.md
      - Micro-batches and pipelines: guides/micro-batches.md
      - Models larger than the devices: guides/offloading.md
      - Mixtures of experts: guides/experts.md
      - Long contexts: guides/long-contexts.md
      - Moving from DDP or FSDP2: guides/moving.md
      - Generating, inspecting and saving: guides/outside.md
      - Hooks, attributes and settings: guides/python.md
      - Models that look at values: guides/values.md
      - Running on GPUs: guides/gpus.md
      - Composing the passes: guides/passes.md
      - Adding a rule or a cost: guides/extending.md
  - How it works:
      - The planner: how/planner.md
      - Predicted times: how/predictions.md
      - Sharding: how/ilp.md
      - Rotor: how/rotor.md
      - Pofo: how/pofo.md
  - API:
      - fxmeta: api/fxmeta.md
      - ckptsolve: api/ckptsolve.md
      - shardsolve: api/shardsolve.md
      - shardruntime: api/shardruntime.md
      - Integrations: api/integrations.md
  - Reference:
      - Devices and clusters: formats/descriptions.md
      - Plan files: formats/plans.md
      - Limits: limits.md
      - Benchmarks: benchmarks.md
      - Contributing: contributing.md
