from dpshift.cli.main import main

main()
