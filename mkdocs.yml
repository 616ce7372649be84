site_name: Foldline
site_dir: build/site
use_directory_urls: false # So that the built pages can be opened as files.
watch: [README.md, kernel, runtime, providers, integrations]

hooks: [docs/site/hooks.py]
exclude_docs: |
  /site/*
  !/site/site.css
not_in_nav: /source/

theme:
  name: readthedocs
  highlightjs: false # It would be fetched from another host.
  navigation_depth: 2
extra_css: [site/site.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: { permalink: true, toc_depth: 3 }
  - pymdownx.highlight: { noclasses: true, pygments_style: friendly }
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            docstring_section_style: list
            extensions: [docs/site/fields.py]
            filters: ["!^_", "!^type$"] # Every event has a `type`, which the page on the stored format lists.
            merge_init_into_class: true
            group_by_category: false
            inherited_members: true
            members_order: alphabetical
            separate_signature: true
            show_root_heading: true
            show_root_full_path: true
            heading_level: 1
            show_signature_annotations: true
            signature_crossrefs: true
            show_overloads: false
            show_source: false
            line_length: 88

nav:
  - Home: index.md
  - tutorial.md
  - migrating.md
  - Sessions: [sessions.md, control.md, managing-sessions.md, chat-ui.md]
  - Agents: [tools.md, mcp.md, approvals.md, hooks.md, agents.md, typed-output.md]
  - Past the window: [compaction.md, recall.md, search.md, refused-requests.md]
  - Models: [providers.md, model-requests.md, clouds.md, provider-errors.md, custom-provider.md]
  - Other loops: [own-loop.md, frameworks.md]
  - Production: [deployment.md, postgresql.md, guarantees.md, observability.md, cost.md, performance.md]
  - In a terminal: [cli.md, transcripts.md, report.md]
  - Inside: [architecture.md, stored-format.md, development.md]
  - API reference:
      - foldline.kernel: api/kernel.md
      - foldline.kernel.stores: api/kernel.stores.md
      - foldline.runtime: api/runtime.md
      - foldline.providers: api/providers.md
      - foldline.integrations: api/integrations.md
