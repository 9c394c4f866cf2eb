# `nox -s site` builds it. Paths in `nav` are from the repository's root: see docs/site.py.
site_name: Meshwright
use_directory_urls: false
hooks: [docs/site.py]
theme:
  name: material
  font: false # Its fonts would be fetched from Google by each reader.
  features: [content.code.copy, navigation.sections, search.highlight]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: { permalink: true }
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: README.md
  - Tutorial: docs/tutorial.md
  - The commands:
      - docs/fine-tuning.md
      - docs/data.md
      - docs/objectives.md
      - docs/grpo.md
      - docs/adapters.md
      - docs/evaluating.md
      - docs/serving.md
      - docs/migrating.md
  - Models:
      - docs/families.md
      - docs/wrappers.md
      - docs/images.md
      - docs/number-formats.md
  - At scale:
      - docs/sharding.md
      - docs/checkpoints.md
      - docs/clusters.md
      - docs/kernels.md
      - docs/performance.md
  - Your own code:
      - docs/library.md
      - docs/loop.md
      - docs/plugins.md
      - examples/plugin/README.md
  - Reference:
      - docs/reference/plan.md
      - docs/reference/commands.md
      - docs/reference/python.md
      - docs/reference/plugin-api.md
      - docs/checkpoint-format.md
  - The project:
      - docs/status.md
      - docs/architecture.md
      - docs/contributing.md
      - CHANGELOG.md
