# The sector of the ground state.
symmetries: translate(k=0) |> spinflip(1)
