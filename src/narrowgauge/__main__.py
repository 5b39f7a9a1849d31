from narrowgauge.cli import main

main()
