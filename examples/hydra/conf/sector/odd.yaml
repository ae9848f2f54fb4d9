# The sector of the lowest triplet.
symmetries: translate(k=pi) |> spinflip(-1)
