site_name: mxrec
site_description: Collision-free sparse embeddings for TensorFlow and Keras 3
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Guides:
      - install.md
      - Tutorial: tutorial.md
      - examples.md
      - training.md
      - retrieval.md
      - saving.md
      - serving.md
      - operating.md
      - sizing.md
      - ranks.md
      - profiler.md
      - Moving from Keras: from-keras.md
      - from-tfra.md
      - from-recsdk.md
      - upgrading.md
  - Reference:
      - interface.md
      - api.md
      - keras.md
      - troubleshooting.md
      - failures.md
      - formats.md
      - performance.md
      - gpu.md
      - glossary.md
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
