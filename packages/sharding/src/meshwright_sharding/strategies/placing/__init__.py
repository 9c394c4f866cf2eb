"""What every strategy starts from: equal weights in all processes, each keeping its share."""
