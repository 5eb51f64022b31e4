# `make docs` copies the README and the folders that it links to into docs_dir, and builds this.
site_name: raypipe
docs_dir: build/manual
site_dir: build/site
theme: readthedocs
strict: true
validation:
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
