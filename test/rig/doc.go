// Package rig is what the end-to-end tests and the benchmarks share. It starts a lab of two nodes, and drives it
// through the commands and APIs that its users have.
//
// A test package calls Main from its TestMain. Each test then calls New, creates pods with Rig.Create, and follows
// them through Guest. A method named Want... checks something now, and one named Await... waits for it.
//
// Faults and restarts affect every test in a lab, so a test that causes any must not call t.Parallel.
package rig
