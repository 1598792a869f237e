! Sends and sums GPU buffers through the Fortran bindings, which enter libmpi by its profiling names.
program fortran
    use, intrinsic :: iso_c_binding
    use mpi_f08
    implicit none
    interface
        integer(c_int) function cu_init(flags) bind(c, name="cuInit")
            import
            integer(c_int), value :: flags
        end function
        integer(c_int) function cu_retain(context, device) bind(c, name="cuDevicePrimaryCtxRetain")
            import
            type(c_ptr) :: context
            integer(c_int), value :: device
        end function
        integer(c_int) function cu_set_current(context) bind(c, name="cuCtxSetCurrent")
            import
            type(c_ptr), value :: context
        end function
        integer(c_int) function cu_allocate(address, len) bind(c, name="cuMemAlloc_v2")
            import
            type(c_ptr) :: address
            integer(c_size_t), value :: len
        end function
        integer(c_int) function cu_copy(to, from, len) bind(c, name="cuMemcpy")
            import
            type(c_ptr), value :: to, from
            integer(c_size_t), value :: len
        end function
    end interface

    integer, parameter :: n = 50000
    integer(c_size_t), parameter :: bytes = 4 * n
    integer, target :: host(n)
    integer, pointer, contiguous, asynchronous :: sent(:), received(:)
    type(c_ptr) :: context, first, second
    type(MPI_Request) :: requests(2)
    type(MPI_Status) :: statuses(2)
    integer :: rank, count, i

    call MPI_Init()
    call MPI_Comm_rank(MPI_COMM_WORLD, rank)
    call check(cu_init(0))
    call check(cu_retain(context, 0))
    call check(cu_set_current(context))
    call check(cu_allocate(first, bytes))
    call check(cu_allocate(second, bytes))
    call c_f_pointer(first, sent, [n])
    call c_f_pointer(second, received, [n])
    host = [(i * (rank + 2), i = 1, n)]
    call check(cu_copy(first, c_loc(host), bytes))

    call MPI_Irecv(received, n, MPI_INTEGER, 1 - rank, 0, MPI_COMM_WORLD, requests(1))
    call MPI_Isend(sent, n, MPI_INTEGER, 1 - rank, 0, MPI_COMM_WORLD, requests(2))
    call MPI_Waitall(2, requests, statuses)
    call MPI_Get_count(statuses(1), MPI_INTEGER, count)
    call check(count - n)
    call expect(3 - rank)

    call MPI_Iallreduce(MPI_IN_PLACE, received, n, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, requests(1))
    call MPI_Wait(requests(1), MPI_STATUS_IGNORE)
    call expect(5)
    print '(a)', 'fortran passed'
    call MPI_Finalize()

contains
    subroutine check(code)
        integer, intent(in) :: code
        if (code /= 0) error stop 'a check failed'
    end subroutine

    ! The receive buffer must hold the multiples of this factor.
    subroutine expect(factor)
        integer, intent(in) :: factor
        call check(cu_copy(c_loc(host), second, bytes))
        if (any(host /= [(i * factor, i = 1, n)])) error stop 'wrong data'
    end subroutine
end program
