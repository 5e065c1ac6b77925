"""The same as `dpshift subpopulation`, with the same flags."""

from dpshift.cli.main import run_script

if __name__ == "__main__":
    run_script("subpopulation")
