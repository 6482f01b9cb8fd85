    push rbp
    mov rbp, rsp
    test rdi, 1                              ; cast
    jne L0                                   ; cast
    mov r8, 0                                ; Engine(Shapes), cast
    mov r9d, [rdi]                           ; cast, traps: cast failure
    cmp dword ptr [r8+r9+0x24], 0xc8         ; cast
    jne L1                                   ; cast
    cmp dword ptr [rsi], 0x108               ; cast
    jne L2                                   ; cast
    mov rax, rdi                             ; cast
    mov rcx, rsi                             ; cast
    mov rsp, rbp
    pop rbp
    ret
L0:
    ud2                                      ; cast, traps: cast failure
L1:
    ud2                                      ; cast, traps: cast failure
L2:
    ud2                                      ; cast, traps: cast failure
