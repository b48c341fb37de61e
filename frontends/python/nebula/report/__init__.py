"""`nebula report`: from run folders to one HTML page.

runs.py reads the folders, and timeline.py their traces. gaps.py says what they lack, and
diagnosis.py what limits a run. tables.py, route.py and charts.py shape what is shown, and page.py
puts it into assets/page.html.
"""
