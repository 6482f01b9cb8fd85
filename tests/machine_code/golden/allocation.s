    push rbp
    mov rbp, rsp
    sub rsp, 0x10
    mov rax, [r15+0x38]                      ; allocation
    lea r8, [rax+0x10]                       ; allocation
    mov [r15+0x38], r8                       ; allocation
    cmp r8, [r15+0x40]                       ; allocation
    jae L1                                   ; allocation
L0:
    mov qword ptr [rax], 0x88                ; allocation
    mov [rax+8], rdi                         ; allocation
    add rsp, 0x10
    mov rsp, rbp
    pop rbp
    ret
L1:
    mov [r15+0x38], rax                      ; allocation
    mov qword ptr [r15+0x940], 0x10          ; allocation
    mov [rsp], rdi                           ; allocation
    call                                     ; Allocate, stack map [rbp-0x10]
    mov rax, [r15+0x940]
    mov rdi, [rsp]
    jmp L0
