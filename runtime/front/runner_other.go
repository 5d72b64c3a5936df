//go:build !linux

package main

import "syscall"

// dieWithParent does nothing here: only Linux can signal a child when its parent dies.
func dieWithParent() *syscall.SysProcAttr { return nil }
