"""What nodes report, the view of a swarm that is made from it, the metrics and the page."""
