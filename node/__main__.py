from dgrpo.node.cli.app import main

main()
