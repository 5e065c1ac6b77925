"""The `dpshift` command without the drawing of figures, which is half of a small study's time."""

from dpshift.cli.main import main
from dpshift.report.figures import Plot

Plot.saved = lambda *_, **__: b""
main()
