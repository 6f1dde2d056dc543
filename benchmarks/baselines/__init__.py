"""The alternatives that tfrobust is compared with."""
