# The site: mkdocs build -f docs/site/mkdocs.yml writes it to build/site, and `serve` in place of
# `build` shows it. It needs Doxygen, and the packages in requirements.txt.
site_name: ncclpp
site_description: Checked C++17 collectives over NCCL and CUDA, with deadlines
docs_dir: ..
site_dir: ../../build/site
use_directory_urls: false
exclude_docs: |
  /Doxyfile
  /site/*
  !/site/style.css
watch: [../../include, ../../tests/sim/include]
hooks: [hooks.py]

strict: true
validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

theme:
  name: material
  font: false # The theme's fonts would come from another host.
  icon:
    logo: material/graph-outline
  features:
    - content.code.copy
    - navigation.footer
    - navigation.indexes
    - navigation.tabs
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
      toggle: {icon: material/weather-night, name: Use dark colours}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey
      toggle: {icon: material/weather-sunny, name: Use light colours}
extra_css: [site/style.css]

plugins:
  - search:
      # Splits nc::mesh and comm.wait() into words, and leaves all_reduce whole.
      separator: '[\s\-,.:;=()\[\]{}<>&*"/]+'

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as on GitHub.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
