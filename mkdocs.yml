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
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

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
            heading_level: 2
            members_order: source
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
  - Formats:
      - Devices and clusters: formats/descriptions.md
  - How it works:
      - Rotor: how/rotor.md
      - Pofo: how/pofo.md
