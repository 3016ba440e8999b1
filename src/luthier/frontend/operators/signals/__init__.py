"""Spectra: Fourier transforms and mel filters."""
