"""`trimtab report`: one offline HTML page about one or more run folders."""
