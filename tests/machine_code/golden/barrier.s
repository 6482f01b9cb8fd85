    push rbp
    mov rbp, rsp
    lea rax, [rdi+8]
    shr rax, 9                               ; barrier
    cmp byte ptr [rax], 3                    ; barrier
    jne L1                                   ; barrier
L0:
    mov [rdi+8], rsi
    mov rsp, rbp
    pop rbp
    ret
L1:
    mov rcx, [r15+0x100]                     ; barrier
    add rcx, 0xffffffffffffffff              ; barrier
    mov [r15+0x100], rcx                     ; barrier
    test rcx, rcx                            ; barrier
    jl L2                                    ; barrier
    mov rcx, [r15+0xd8]                      ; barrier
    movzx rax, byte ptr [rax]                ; barrier
    lea rdx, [r15]
    mov rax, [rdx+rax*8+0xe0]                ; barrier
    mov rdx, rsi                             ; barrier
    sub rdx, rcx                             ; barrier
    cmp rdx, rax                             ; barrier
    jae L0                                   ; barrier
L2:
    lea rax, [rdi+8]
    mov [r15+0x28], rax                      ; barrier
    mov [r15+0x30], rsi                      ; barrier
    call                                     ; Stub(Barrier), barrier
    jmp L0
