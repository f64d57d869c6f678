site_name: farcall
site_dir: build/site
strict: true
theme:
  name: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/documented]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            inherited_members: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            separate_signature: true
nav:
  - index.md
  - tutorial.md
  - migrating.md
  - How to:
      - guide.md
      - serving.md
      - many-workers.md
      - data.md
      - training.md
      - long-runs.md
      - debugging.md
      - machines.md
      - gpu.md
      - testing.md
  - Reference:
      - api.md
      - options.md
      - values.md
      - command.md
      - failures.md
      - security.md
  - architecture.md
  - benchmarks.md
