"""`nebula doctor`: what this machine can run, and what stands in a job's way.

installation.py looks at the tools and packages, devices.py trains a tiny model on each device, and
links.py tries a job's addresses. Each yields the findings of finding.py.
"""
