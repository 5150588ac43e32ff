"""What one page of the manual needs beyond manual_inputs: docs/drop-ins.md has drop_ins.py, man/avgfs.1 avgfs_1.py.

prepare(names) runs before the page's examples and check(names) after them, in their folder. Both are optional.
`names` holds the globals of the page's Python examples.
"""
