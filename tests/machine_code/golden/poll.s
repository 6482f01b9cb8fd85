    push rbp
    mov rbp, rsp
    sub rsp, 0x10
L0:
    mov rax, [r15]
    test [rax], eax                          ; poll, a fault resumes at L4
L1:
    test rdi, rdi
    je L3
    mov rdi, [rdi+8]
    xor eax, eax
    add eax, 0x400
    xor ecx, ecx
L2:
    test rdi, rdi
    je L3
    mov rdx, [rdi+8]
    test rdx, rdx
    je L3
    mov rdi, [rdx+8]
    add ecx, 2
    cmp ecx, eax
    jne L2
    jmp L0
L3:
    add rsp, 0x10
    mov rsp, rbp
    pop rbp
    ret
L4:
    mov [rsp], rdi
    call                                     ; Safepoint, stack map [rbp-0x10]
    mov rdi, [rsp]
    jmp L1
