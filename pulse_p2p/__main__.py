from pulse_p2p.cli.main import main

main()
