site_name: jaxmuon
theme: readthedocs
hooks: [docs/site_hooks.py]
exclude_docs: |
  site_hooks.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options: { heading_level: 3, show_root_heading: true, show_source: false, docstring_options: { warnings: false } }
nav:
  - README.md
  - Guides: [pretraining.md, finetuning.md, evaluation.md, generation.md, own-models.md, troubleshooting.md]
  - The trainer: [training.md, config.md, data.md, chats.md, adapters.md, preferences.md, checkpoints.md, models.md]
  - At scale: [devices.md, planning.md, clusters.md, accelerators.md, glm5-744b.md]
  - The libraries: [optimizer.md, ties.md, pipeline.md, testing.md, migrating.md, api.md]
  - The project: [CHANGELOG.md, CONTRIBUTING.md, architecture.md, measurements.md, speed.md, tests/fixtures/README.md]
