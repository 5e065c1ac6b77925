"""The same as `dpshift margin`, with the same flags."""

from dpshift.cli.main import run_script

if __name__ == "__main__":
    run_script("margin")
