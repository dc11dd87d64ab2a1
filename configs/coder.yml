# A coding agent for an editor or a terminal. It works in the folder that the client opened.
# Set OPENAI_API_KEY, or set AGENTPOOL_MODEL (say, to anthropic:claude-sonnet-5-5) and that provider's key.
name: coder
default_agent: coder

agents:
  coder:
    description: Reads, changes and runs code. Asks before each edit, and runs commands in a sandbox.
    model: ${AGENTPOOL_MODEL:-openai:gpt-6.1-sol}
    system_prompt: |
      You are a careful programmer, working in the user's project. Paths start at the project's folder.
      Read AGENTS.md first if there is one, and read a file before you change it. Follow the project's conventions.
      Keep a plan for work of more than a few steps. Make small edits with the file tools, and run the tests that cover them.
      Ask when the choice is the user's to make. End by saying what you changed and what you did not check.
    usage_limits: {request_limit: 200}
    retries: 3
    tools:
      - type: file_access
      - {type: bash, timeout: 10m, requires_confirmation: false}  # it still asks to leave the sandbox
      - type: plan
      - type: question
      - type: skills
      - {type: subagent, agents: [explorer]}

  explorer:
    description: Finds and explains code. Changes nothing.
    model: ${AGENTPOOL_MODEL:-openai:gpt-6.1-sol}
    system_prompt: Answer the question from the project's files. Be brief, and name the paths and lines that matter.
    usage_limits: {request_limit: 100}
    retries: 3
    tools:
      - {type: file_access, read_only: true}
