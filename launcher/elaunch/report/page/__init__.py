"""A run as one HTML page, with no script and nothing to fetch.

`story` and `history` read the journal, `costs` and `outliers` draw conclusions, and `markup` and
`chart` know HTML and SVG. Each other module writes one section, and `document` joins them.
"""
