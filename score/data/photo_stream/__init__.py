"""Build the photo stream's datasets from public photographs. All changes of clothes are simulated.

`sources` lists each source's images and labels, `garments` simulates the outfits, and `builder` writes the datasets.
"""
