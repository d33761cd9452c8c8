name: STL10
