from baton_server.cli import main

main()
