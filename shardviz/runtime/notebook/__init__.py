"""What a notebook adds to a cluster: the `%%ranks` `magic`, and the `cluster_view` of a status."""
