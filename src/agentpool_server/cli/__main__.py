from agentpool_server.cli import main

main()
