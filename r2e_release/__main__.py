"""`python -m r2e_release`: the command line, also from the copy of the code inside a release."""

from r2e_release.cli.main import main

main(prog_name="r2e-release")
