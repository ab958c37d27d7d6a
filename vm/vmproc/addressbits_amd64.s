#include "textflag.h"

// func addressSizes() uint32
TEXT ·addressSizes(SB), NOSPLIT, $0-4
	MOVL $0x80000008, AX
	XORL CX, CX
	CPUID
	MOVL AX, ret+0(FP)
	RET
