    push rbp
    mov rbp, rsp
    lea rax, [rip]                           ; Global(0)
    add dword ptr [rip], 1                   ; Global(0)
    mov rsp, rbp
    pop rbp
    ret
