site_name: mxrec
site_description: Collision-free sparse embeddings for TensorFlow and Keras 3
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Start:
      - Installing: install.md
      - Tutorial: tutorial.md
      - Examples: examples.md
      - Troubleshooting: troubleshooting.md
  - Moving to mxrec:
      - From Keras: from-keras.md
      - From TFRA: from-tfra.md
      - From RecSDK: from-recsdk.md
      - From an earlier mxrec: upgrading.md
  - Manual:
      - interface.md
      - api.md
      - training.md
      - keras.md
      - saving.md
      - sizing.md
      - ranks.md
      - profiler.md
      - gpu.md
      - performance.md
  - Development:
      - architecture.md
      - contributing.md

theme:
  name: material
  font: false  # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
  - toc:
      permalink: true

hooks: [tools/site_hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # which would import TensorFlow
            extensions: ["tools/site_hooks.py:FenceDoctests"]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            line_length: 90
