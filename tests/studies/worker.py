"""The `dpshift` command without the drawing of figures."""

from dpshift.cli.main import main
from dpshift.report.figures import Plot

Plot.saved = lambda *_, **__: b""
main()
