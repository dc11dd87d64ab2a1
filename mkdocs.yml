# The manual as a site: `mkdocs serve` shows it, and `mkdocs build` writes it to site/.
site_name: agentpool
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
theme:
  name: material
  font: false  # or each page would load fonts from another server
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
markdown_extensions: [tables, pymdownx.superfences, {toc: {permalink: true}}]
nav:
  - index.md
  - Start:
      - start/tutorial.md
      - start/studio.md
      - start/cli.md
  - Guides:
      - guides/manifest.md
      - guides/models.md
      - guides/tools.md
      - guides/sandbox.md
      - guides/mcp-tools.md
      - guides/approvals.md
      - guides/sessions.md
      - guides/memory.md
      - guides/knowledge.md
      - guides/teams.md
      - guides/python-agents.md
      - guides/external-agents.md
      - guides/middleware.md
      - guides/automation.md
      - guides/stored-agents.md
      - guides/debugger.md
      - guides/prompts.md
      - guides/evals.md
      - guides/support.md
      - guides/examples.md
  - Clients:
      - clients/openai.md
      - clients/anthropic.md
      - clients/vercel.md
      - clients/slack.md
      - clients/acp.md
      - clients/opencode.md
      - clients/agui.md
      - clients/a2a.md
      - clients/mcp.md
      - clients/rest.md
  - Operating:
      - operating/security.md
      - operating/accounts.md
      - operating/limits.md
      - operating/operation.md
      - operating/observability.md
      - operating/deploy.md
      - operating/crashes.md
      - operating/performance.md
  - Reference:
      - reference/manifest.md
      - reference/cli.md
      - reference/python.md
  - Contributing:
      - architecture.md
      - internals.md
