// Package manual checks the manual without a lab: its links, and its lists of the names that the code uses.
package manual
