"""This package implements `check`: does a drafter suit its target, what does it gain, what would fix it?"""
