from splitflash.cli import main

main()
