"""The program behind `narrowgauge train`. Only `narrowgauge.train.plot.plot_runs` is public."""
