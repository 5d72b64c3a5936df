module dunnage/front

go 1.26
