    push rbp
    mov rbp, rsp
    mov rsi, 0                               ; MemoryBase(0)
    lea r8, [rsi+8]
    test r8, 3
    jne L0
    xchg [rsi+8], edi                        ; traps: out of bounds memory access
    mov rsp, rbp
    pop rbp
    ret
L0:
    ud2                                      ; traps: unaligned atomic
