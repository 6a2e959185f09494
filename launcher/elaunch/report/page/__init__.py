"""A run as one HTML page, with no script and nothing to fetch.

`history` reads the charts' data, `costs` and `outliers` analyze it, and `markup` and `chart` build
HTML and SVG. Each other module writes one section, and `document` joins them.
"""
