"""The `pulse` command. It imports next to nothing itself, so that an early Ctrl-C shows no traceback."""

import signal


def main() -> None:
    if signal.getsignal(signal.SIGINT) == signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from pulse_p2p.cli.main import main as run

    run()


if __name__ == "__main__":
    main()
